//! Tools, fetching, trust and secret sources.
