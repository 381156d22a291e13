"""Tables and figures in each format, whatever they show."""
