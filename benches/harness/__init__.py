"""What the benchmarks share: data, a throwaway PostgreSQL, tidemill, its peers and the report."""
