//! Loading, merging and resolving files.
