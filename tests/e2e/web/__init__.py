"""The web page in Chromium, on a real fleet with a scripted model."""
