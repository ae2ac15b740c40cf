"""Policy comparison, the HTML report and the dashboard."""
