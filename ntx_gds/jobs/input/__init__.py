"""These modules turn the file that a user saved into batch items.

`file` reads its text, and `layout` tells how the requests lie in it. `table` and `json_document`
cut it into entries, unless each line is one. `items` parses an entry, and `reader` joins the steps.
"""
