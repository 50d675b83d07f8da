def product_obstacle(p):
    return "no kernels yet"


quantization_obstacle = dequantization_obstacle = product_obstacle
plan_product = plan_quantization = plan_dequantization = None
