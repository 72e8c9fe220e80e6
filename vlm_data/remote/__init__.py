"""Files on web servers and object stores, and the local cache of what was read from them."""
