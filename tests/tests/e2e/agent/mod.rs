//! The front, the agent, logs and reconciling.
