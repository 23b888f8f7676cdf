"""task=traffic: the server under a load of many clients, or under an agent's conversations."""
