"""The few moves that ops are made of. Only here do platforms and sizes matter."""
