"""Tables with a row for each image, as people, spreadsheets and annotation tools save them.

`table.read_table` is the way in. It takes these steps:

    cells          the file as rows of text
    image_column   the delimiter, and the column that names the images
    columns        the header, and what each other column is for
    label_cells    whether the labels are classes, tags or numbers
"""
