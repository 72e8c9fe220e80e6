"""Plain text as one long run of tokens, which is served in sliding windows.

files -> documents -> pieces -> token file -> TokenDataset -> a Loader's source
"""
