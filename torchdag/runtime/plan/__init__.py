"""Plans: a trace with its memory laid out, ready to replay."""
