"""The shapes of trees of drafts."""
