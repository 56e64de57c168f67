"""Images, video and audio: from what users give to tokens and the inputs of a tower."""
