"""The loss scaler, which works without `Step`."""
