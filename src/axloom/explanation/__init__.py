"""What `explain` and `plan` give: records of the passes, as text and as a page."""
