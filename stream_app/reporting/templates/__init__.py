"""The HTML, CSS and JavaScript of the dashboard and the report."""
