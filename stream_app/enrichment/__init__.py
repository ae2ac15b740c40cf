"""What is added to a search before it is ranked: catalog fields and user history. No I/O."""
