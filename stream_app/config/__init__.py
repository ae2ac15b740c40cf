"""The definition (what is ranked) and the settings (where it runs)."""
