"""A watch: rounds of one probe over days, each beside a control, and an alarm with a stated error rate."""
