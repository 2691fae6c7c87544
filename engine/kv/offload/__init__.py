"""KV offloading: pages in host memory or on Redis, and the transfers to and from them."""
