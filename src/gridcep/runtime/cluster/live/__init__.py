"""A deployment behind the live server: its engine, and its subscriptions on the producers' nodes."""
