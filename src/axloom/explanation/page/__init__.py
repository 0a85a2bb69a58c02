"""The page. Python turns the records into data, and the scripts in `assets` draw that."""
