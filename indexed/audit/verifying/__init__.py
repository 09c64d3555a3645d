"""Finding damage in a dataset (`indexed verify`), and mending it (`indexed repair`)."""
