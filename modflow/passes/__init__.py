"""Graph passes. They work on plain networkx DAGs whose nodes iterate in execution order."""
