"""The table that every manifest becomes."""
