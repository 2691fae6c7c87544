"""How our processes talk to each other: calls, heartbeats, and a child whose functions any thread can call."""
