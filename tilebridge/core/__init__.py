"""The IR, its analyses and its passes. Nothing here names a vendor or imports the rest of the package."""
