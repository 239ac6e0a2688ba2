"""Recording a forward's torch calls, and replaying them against a recording."""
