"""The three ways to carry out the ops of a run. All that differs between them is here."""
