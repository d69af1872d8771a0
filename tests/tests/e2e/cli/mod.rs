//! Arguments and output of `octoctl`.
