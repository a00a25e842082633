"""Images and audio: from a caller's file to embeddings that the decoder reads."""
