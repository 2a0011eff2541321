"""The HTML report of a run, and the tables, figures and methods text for a paper."""
