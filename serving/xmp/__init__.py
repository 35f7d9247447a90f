"""Face regions and keywords in XMP metadata."""
