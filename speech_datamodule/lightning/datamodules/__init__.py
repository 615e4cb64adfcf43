"""The public DataModules."""
