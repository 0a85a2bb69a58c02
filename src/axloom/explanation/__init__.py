"""The results of `explain` and `plan`: what the passes recorded, as text and as an HTML page."""
