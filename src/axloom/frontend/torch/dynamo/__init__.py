"""Living under Dynamo: what it guards, keeps and compiles again, and what runs in eager."""
