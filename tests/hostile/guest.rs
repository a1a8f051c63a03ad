//! Leaving the application its signals, its standard streams and its tools.
