"""What all workers share before a request goes out: limits, and providers' outages."""
