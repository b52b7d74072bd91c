"""Views of a record. The passes work on networkx DAGs whose nodes iterate in execution order."""
