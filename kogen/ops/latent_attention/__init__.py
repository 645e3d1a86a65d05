"""`latent_attention`: attention in which all heads share one cached vector, as in MLA."""
