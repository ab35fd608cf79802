"""Moving sessions between a stock worker and Turnpike. A session is copied only onto an earlier state of itself."""
