"""The replica as a Ray Serve deployment, and what it says to gateways."""
