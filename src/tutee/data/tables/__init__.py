"""Tables with a row for each image, as people, spreadsheets and annotation tools save them."""
