"""Getting statements to PostgreSQL: connections, transactions, retries and the schema."""
