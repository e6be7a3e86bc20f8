"""The one table of a data set: each image with its part, its group and its targets, and what was left out.

A **picture** is an image that is data, as opposed to a mask or a figure. A **part** is train, unlabelled, val or test.
The verbs call `split.open_split` or `split.open_images`. Both begin with `reading.read_catalogue`, whose steps are:

    roots     opens the paths that the user names, and `inventory` numbers their image files
    roles     says which files are pictures and in which part, by `data.readers`, `other_files`, `exclude` and `parts`
    labels    finds their targets, in `label_tables` or by `folder_labels`

`open_split` then holds one part out, or draws a `share` by the `grouping`, and returns the parts as `rows`. A run keeps
the result as `stored` writes it.
"""
