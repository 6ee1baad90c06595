"""The public searches, and what they do with several devices once each is tuned."""
