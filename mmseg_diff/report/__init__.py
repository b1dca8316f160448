"""A comparison's HTML report, with its tables and figures."""
