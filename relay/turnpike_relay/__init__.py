"""The relay: joins the iii engine, admits turns, and delivers their results and events."""
