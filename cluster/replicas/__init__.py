"""The replica, its Ray Serve deployment, and the messages that it exchanges with gateways."""
