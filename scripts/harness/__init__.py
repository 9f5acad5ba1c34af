"""What the benchmark scripts share: peers, server processes and the memory's bandwidth."""
