"""What the layers keep of each text, and its one owner, the `Store`."""
