"""The planner divides VRAM and RAM before anything is allocated, and forecasts the speed."""
