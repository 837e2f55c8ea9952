"""Images with landmark and contour labels, in Unity's and COCO's formats."""
